# The FiLM paper's iTransformer, joined to the fundamentals by a gated multimodal unit.
BASE_CONFIG_PATH: ../handlers/csi_all.yaml
experiment_name: gmu_itransformer_csi_all
qlib_init:
  provider_uri: {{ (QLIB_DATA or "~/.qlib/qlib_data/baostock") | tojson }}
task:
  model:
    class: FusionRanker
    module_path: qlib_film.models
    kwargs:
      encoder: itransformer
      fusion: gmu
      lr: 0.0003
      schedule: one_cycle
      n_epochs: 10
      early_stop: 15
      seeds: [42, 123, 777]
