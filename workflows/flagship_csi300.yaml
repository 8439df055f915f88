# Our best model on the RSAP-DFM paper's label and test period. Unlike the paper's, it is fine-tuned every half year.
BASE_CONFIG_PATH: ../handlers/alpha360.yaml
experiment_name: flagship_csi300
qlib_init:
  provider_uri: {{ (QLIB_DATA or "~/.qlib/qlib_data/baostock") | tojson }}
task:
  model:
    class: Rolling
    module_path: qlib_film.models
    kwargs:
      months: 6
      train_to_start: true
      warm_start: true
      warm_start_epochs: 1
      model:
        class: RSAPDFM
        module_path: qlib_film.models
        kwargs:
          n_epochs: 8
          seeds: [42, 123, 777]
  dataset:
    kwargs:
      handler:
        kwargs:
          window: 20
          bar_shapes: true
          learn_return_weight: 0.5
      segments:
        train: [2008-01-01, 2016-06-30]
        valid: [2016-07-01, 2016-12-31]
