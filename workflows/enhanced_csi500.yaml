# CSI500 enhanced: rebalanced weekly at the next day's VWAP. For another index, change `index` and `benchmark`.
BASE_CONFIG_PATH: ../handlers/selection.yaml
experiment_name: enhanced_csi500
qlib_init:
  provider_uri: {{ (QLIB_DATA or "~/.qlib/qlib_data/baostock") | tojson }}
task:
  portfolio:
    strategy:
      kwargs:
        index: csi500
    backtest:
      benchmark: SH000905
