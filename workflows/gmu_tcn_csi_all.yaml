# The FiLM paper's TCN, joined to the fundamentals by a gated multimodal unit.
BASE_CONFIG_PATH: ../handlers/csi_all.yaml
experiment_name: gmu_tcn_csi_all
qlib_init:
  provider_uri: {{ (QLIB_DATA or "~/.qlib/qlib_data/baostock") | tojson }}
task:
  model:
    class: FusionRanker
    module_path: qlib_film.models
    kwargs:
      encoder: tcn
      fusion: gmu
      lr: 0.0003
      schedule: cosine
      n_epochs: 10
      early_stop: 10
      seeds: [42, 123, 777]
