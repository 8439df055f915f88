# Qlib's LightGBM on the sample day's 20 features.
BASE_CONFIG_PATH: ../handlers/csi_all.yaml
experiment_name: lightgbm_csi_all
qlib_init:
  provider_uri: {{ (QLIB_DATA or "~/.qlib/qlib_data/baostock") | tojson }}
task:
  model:
    class: LGBModel
    module_path: qlib.contrib.model.gbdt
    kwargs:
      learning_rate: 0.03
      num_leaves: 31
      min_data_in_leaf: 200
      feature_fraction: 0.8
      seed: 42
