# RSAP-DFM on CSI300.
BASE_CONFIG_PATH: ../handlers/alpha360.yaml
experiment_name: rsap_dfm_csi300
qlib_init:
  provider_uri: {{ (QLIB_DATA or "~/.qlib/qlib_data/baostock") | tojson }}
task:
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
          window: 20  # the last 20 of Alpha360's 60 days
          bar_shapes: true
