# Our best ranker on the FiLM paper's label and month-ends: the enhanced portfolios' model, trained on ranks.
BASE_CONFIG_PATH: ../handlers/selection.yaml
experiment_name: flagship_csi_all
qlib_init:
  provider_uri: {{ (QLIB_DATA or "~/.qlib/qlib_data/baostock") | tojson }}
task:
  model:
    kwargs:
      model:
        kwargs:
          seeds: [42]
          neutralise: [float_size, industry]
  dataset:
    kwargs:
      handler:
        kwargs:
          sampling: month_end
          learn_sampling: week_end
          window: 20
          horizon: 20
          label_price: null  # from the signal's own close, as in the paper
          learn_horizons: [5, 20]  # the 20-day rank then has twice the weight of the five-day rank
          learn_return_weight: 0
          learn_neutralise: [float_size]
  portfolio:
    strategy:
      class: TopRankStrategy
      kwargs: {fraction: 0.2, buffer: 0.25}
    backtest:
      benchmark: CSI_ALL_EW
      exchange_kwargs:
        deal_price: close
