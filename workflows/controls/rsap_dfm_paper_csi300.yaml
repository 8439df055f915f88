# RSAP-DFM without our additions: Alpha360 alone, squared error, AdamW and no weight averaging.
BASE_CONFIG_PATH: ../../handlers/alpha360.yaml
experiment_name: rsap_dfm_paper_csi300
qlib_init:
  provider_uri: {{ (QLIB_DATA or "~/.qlib/qlib_data/baostock") | tojson }}
task:
  model:
    class: RSAPDFM
    module_path: qlib_film.models
    kwargs:
      relative: false
      ic_weight: 0
      optimiser: adamw
      lr: 0.002
      weight_decay: 0.001
      average_epochs: 0
      n_epochs: 20
      seeds: [42, 123, 777]
