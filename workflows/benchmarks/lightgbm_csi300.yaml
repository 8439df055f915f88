# Qlib's LightGBM, with its published Alpha360 settings, on the RSAP-DFM paper's label and splits.
BASE_CONFIG_PATH: ../../handlers/alpha360_qlib.yaml
experiment_name: lightgbm_csi300
qlib_init:
  provider_uri: {{ (QLIB_DATA or "~/.qlib/qlib_data/baostock") | tojson }}
task:
  model:
    class: LGBModel
    module_path: qlib.contrib.model.gbdt
    kwargs:
      loss: mse
      learning_rate: 0.0421
      max_depth: 8
      num_leaves: 210
      colsample_bytree: 0.8879
      subsample: 0.8789
      lambda_l1: 205.6999
      lambda_l2: 580.9768
  dataset:
    kwargs:
      handler:
        kwargs:
          infer_processors: []
