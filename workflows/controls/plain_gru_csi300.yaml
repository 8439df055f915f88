# A control for RSAP-DFM: a GRU with the same inputs, loss and optimiser, and no factors or regimes.
BASE_CONFIG_PATH: ../../handlers/alpha360.yaml
experiment_name: plain_gru_csi300
qlib_init:
  provider_uri: {{ (QLIB_DATA or "~/.qlib/qlib_data/baostock") | tojson }}
task:
  model:
    class: PlainGRU
    module_path: qlib_film.models.factor
    kwargs:
      n_epochs: 8
      seeds: [42, 123, 777]
  dataset:
    kwargs:
      handler:
        kwargs:
          window: 20  # the last 20 of Alpha360's 60 days
          bar_shapes: true
