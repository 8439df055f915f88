# An ablation of RSAP-DFM: both losses in one update.
BASE_CONFIG_PATH: ../../handlers/alpha360.yaml
experiment_name: end_to_end_csi100
qlib_init:
  provider_uri: {{ (QLIB_DATA or "~/.qlib/qlib_data/baostock") | tojson }}
task:
  model:
    class: RSAPDFM
    module_path: qlib_film.models
    kwargs:
      bilevel: false
      n_epochs: 7
      seeds: [42, 123, 777]
  dataset:
    kwargs:
      handler:
        kwargs:
          window: 20  # the last 20 of Alpha360's 60 days
          bar_shapes: true
          instruments: csi100
  portfolio:
    strategy:
      kwargs: {topk: 20, n_drop: 2}
    backtest:
      benchmark: SH000903
