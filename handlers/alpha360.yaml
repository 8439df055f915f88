# The RSAP-DFM paper's data set-up: Alpha360 every day, with the return from the next open to the one after.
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
        class: Alpha360Handler
        module_path: qlib_film.handlers
        kwargs:
          instruments: csi300
          label_price: open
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
    - {class: FilmRecord, module_path: qlib_film.evaluation}
    - {class: FactorRecord, module_path: qlib_film.evaluation}
    - {class: ReportRecord, module_path: qlib_film.evaluation}
