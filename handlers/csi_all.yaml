# The FiLM paper's data set-up: the whole A-share market at month-ends, with a 20-day label.
# A workflow overrides any value here by repeating its keys.
qlib_init:
  region: cn
  exp_manager:
    class: ExpManager
    module_path: qlib_film.recorder
    kwargs:
      uri: sqlite:///mlflow.db
      default_exp_name: qlib_film

task:
  dataset:
    class: PanelDataset
    module_path: qlib_film.handlers
    kwargs:
      handler:
        class: FilmHandler
        module_path: qlib_film.handlers
        kwargs:
          instruments: csi_all  # csi_all_annual is the paper's own pool
          sampling: month_end  # or week_end, or N for every Nth day
          window: 60
          horizon: 20
          fundamentals: [roe_avg, np_margin, gp_margin, net_profit, eps_ttm, pe_ttm, pb_mrq, ps_ttm]
          extra_features: {}  # for example {gap: "$open / Ref($close, 1) - 1"}
      segments:
        train: [2010-01-01, 2017-12-31]
        valid: [2018-01-01, 2019-12-31]
        test: [2020-01-01, 2024-12-31]

  # The records below read these two by name, so that a workflow can change one value without repeating the list.
  ranking:
    cost: 0.003
    regimes:
      recovery: [2020-01-01, 2020-12-31]
      regulatory_bear: [2021-01-01, 2022-12-31]
      mixed_recovery: [2023-01-01, 2024-12-31]
  portfolio:
    strategy:
      class: TopRankStrategy
      module_path: qlib_film.evaluation
      kwargs:
        signal: <PRED>
        fraction: 0.2  # topk: 50 holds a fixed number instead
    backtest:
      account: 100000000
      benchmark: CSI_ALL_EW
      exchange_kwargs:
        deal_price: close

  record:
    - {class: SignalRecord, module_path: qlib.workflow.record_temp, kwargs: {model: <MODEL>, dataset: <DATASET>}}
    - {class: SigAnaRecord, module_path: qlib_film.evaluation}
    - {class: RankingRecord, module_path: qlib_film.evaluation, kwargs: <ranking>}
    - {class: PortAnaRecord, module_path: qlib_film.evaluation, kwargs: {config: <portfolio>}}
    - {class: FilmRecord, module_path: qlib_film.evaluation}
    - {class: FactorRecord, module_path: qlib_film.evaluation}
    - {class: ReportRecord, module_path: qlib_film.evaluation}
