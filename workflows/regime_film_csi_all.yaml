# The two papers joined: FiLM conditioned on the firm and on the market regime, with attention across stocks.
BASE_CONFIG_PATH: ../handlers/csi_all.yaml
experiment_name: regime_film_csi_all
qlib_init:
  provider_uri: {{ (QLIB_DATA or "~/.qlib/qlib_data/baostock") | tojson }}
task:
  model:
    class: RegimeFiLM
    module_path: qlib_film.models
    kwargs:
      n_epochs: 3
      seeds: [42]
  dataset:
    kwargs:
      handler:
        kwargs:
          window: 20
          learn_sampling: week_end
          learn_neutralise: [float_size]
          learn_requires: net_profit  # in some data only delisted firms lack reports, which must not be learned
          features: [ret1, overnight1, intraday1, hl_range, turn1, vwap_gap1]
          fundamentals: [film, extended, selection]
