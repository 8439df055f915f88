# The FiLM paper's baseline: Qlib's XGBoost on the sample day's 20 features.
BASE_CONFIG_PATH: ../handlers/csi_all.yaml
experiment_name: xgboost_csi_all
qlib_init:
  provider_uri: {{ (QLIB_DATA or "~/.qlib/qlib_data/baostock") | tojson }}
task:
  model:
    class: XGBModel
    module_path: qlib.contrib.model.xgboost
    kwargs:
      eta: 0.03
      max_depth: 5
      min_child_weight: 200
      subsample: 0.8
      colsample_bytree: 0.8
      seed: 42
