# Qlib's XGBoost, with its published Alpha360 settings, on the RSAP-DFM paper's label and splits.
BASE_CONFIG_PATH: ../../handlers/alpha360.yaml
experiment_name: xgboost_csi300
qlib_init:
  provider_uri: {{ (QLIB_DATA or "~/.qlib/qlib_data/baostock") | tojson }}
task:
  model:
    class: XGBModel
    module_path: qlib.contrib.model.xgboost
    kwargs:
      eval_metric: rmse
      eta: 0.0421
      max_depth: 8
      colsample_bytree: 0.8879
      subsample: 0.8789
  dataset:
    kwargs:
      handler:
        kwargs:
          normalise: false
