# The set-up of the enhanced portfolios: weekly scores for the whole market, from a model that is refitted each year.
# A workflow overrides any value here by repeating its keys. Workflows that keep the model and the dataset share fits.
qlib_init:
  region: cn
  exp_manager:
    class: ExpManager
    module_path: qlib_film.recorder
    kwargs:
      uri: sqlite:///mlflow.db
      default_exp_name: qlib_film

task:
  model:
    class: Rolling
    module_path: qlib_film.models
    kwargs:
      months: 12
      train_to_start: true
      model:
        class: Blend
        module_path: qlib_film.models
        kwargs:
          n_epochs: 3
          seeds: [42, 123, 777]
          members:
            network:
              class: RegimeFiLM
              module_path: qlib_film.models
              kwargs: {}
            trees:
              class: LGBModel
              module_path: qlib.contrib.model.gbdt
              kwargs:
                num_boost_round: 300
                learning_rate: 0.06
                num_leaves: 31
                min_data_in_leaf: 800
                feature_fraction: 0.2
                max_bin: 31
                force_col_wise: true
                seed: 42
  dataset:
    class: PanelDataset
    module_path: qlib_film.handlers
    kwargs:
      handler:
        class: FilmHandler
        module_path: qlib_film.handlers
        kwargs:
          instruments: csi_all
          sampling: week_end
          window: 1  # 20 days take twice as long, for the same validation figures
          label_price: vwap  # the next day's, where the backtest deals
          horizon: 40  # about the holding period that the turnover limit implies
          learn_horizons: [10, 20]
          learn_return_weight: 1
          learn_neutralise: [float_size, industry]
          learn_requires: net_profit  # in some data only delisted firms lack reports, which must not be learned
          features: [ret1, overnight1, intraday1, hl_range, turn1, vwap_gap1]
          fundamentals: [
            selection,
            ret5, ret20, ret120, momentum, ma5_20, rsi14, below_high20, below_high240, overnight20, overnight120,
            intraday20, calm_ret120, busy_ret20, busy_ret60, vol20, vol60, vol240, skew60, gap_size20, range20,
            range_spread20, vwap_gap5, vwap_gap20, vwap_gap60, vwap_place20, upper_shadow20, lower_shadow20, turn5,
            turn20, turn240, turn_surge60, turn_spread20, turn_spread60, price_turn20, price_turn60, ret_turn20,
            turn_then_ret60, amount_spread20, float_size, price, roe_ttm, gp_margin, net_profit, earnings_yield,
            book_yield, sales_yield, earnings_yield_change, profit_growth, profit_surprise, margin_change,
            MIN30, MIN60, MA60, RANK10, RANK60, RSV10, RSV60, BETA5, BETA10, BETA20, BETA30, RSQR30, RESI5, RESI10,
            STD5, STD10, STD30, STD60, CORR10, CORR30, CNTD10, VSTD60, HIGH0, KLOW,
          ]
      segments:
        train: [2008-01-01, 2017-12-31]
        valid: [2018-01-01, 2019-12-31]
        test: [2020-01-01, 2024-12-31]

  # The records below read these two by name, so that a workflow can change one value without repeating the list.
  ranking:
    cost: 0.003
  portfolio:
    strategy:
      class: IndexEnhancementStrategy
      module_path: qlib_film.evaluation
      kwargs:
        signal: <PRED>
    backtest:
      account: 100000000
      exchange_kwargs:
        deal_price: vwap

  record:
    - {class: SignalRecord, module_path: qlib.workflow.record_temp, kwargs: {model: <MODEL>, dataset: <DATASET>}}
    - {class: SigAnaRecord, module_path: qlib_film.evaluation}
    - {class: RankingRecord, module_path: qlib_film.evaluation, kwargs: <ranking>}
    - {class: PortAnaRecord, module_path: qlib_film.evaluation, kwargs: {config: <portfolio>}}
    - {class: ReportRecord, module_path: qlib_film.evaluation}
