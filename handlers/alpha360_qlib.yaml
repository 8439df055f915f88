# The same as alpha360.yaml on Qlib's own handler, which takes minutes and up to 9 GiB. It is for models that need its
# data loader, and for LightGBM, whose published figures include its rows for suspended stocks.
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
    class: DatasetH
    module_path: qlib.data.dataset
    kwargs:
      handler:
        class: Alpha360
        module_path: qlib.contrib.data.handler
        kwargs:
          instruments: csi300
          start_time: 2008-01-01
          end_time: 2020-08-01
          fit_start_time: 2008-01-01
          fit_end_time: 2014-12-31
          label: ["Ref($open, -2) / Ref($open, -1) - 1"]
          infer_processors:
            - {class: RobustZScoreNorm, kwargs: {fields_group: feature, clip_outlier: true}}
            - {class: Fillna, kwargs: {fields_group: feature}}
          learn_processors:
            - {class: DropnaLabel}
            - {class: CSRankNorm, kwargs: {fields_group: label}}
      segments:
        train: [2008-01-01, 2014-12-31]
        valid: [2015-01-01, 2016-12-31]
        test: [2017-01-01, 2020-08-01]

  # The records below read these two by name, so that a workflow can change one value without repeating the list.
  ranking:
    cost: 0  # as in the paper's five-group portfolio
  portfolio:
    strategy:
      class: TopkDropoutStrategy
      module_path: qlib.contrib.strategy
      kwargs: {signal: <PRED>, topk: 50, n_drop: 5, only_tradable: true}  # or suspended holdings use up n_drop
    backtest:
      account: 100000000
      benchmark: SH000300
      exchange_kwargs:
        deal_price: open  # where the label starts

  record:
    - {class: SignalRecord, module_path: qlib.workflow.record_temp, kwargs: {model: <MODEL>, dataset: <DATASET>}}
    - {class: SigAnaRecord, module_path: qlib_film.evaluation}
    - {class: RankingRecord, module_path: qlib_film.evaluation, kwargs: <ranking>}
    - {class: PortAnaRecord, module_path: qlib_film.evaluation, kwargs: {config: <portfolio>}}
    - {class: ReportRecord, module_path: qlib_film.evaluation}
