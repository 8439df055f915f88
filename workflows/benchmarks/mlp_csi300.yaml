# Qlib's MLP, with its published Alpha360 settings, on the RSAP-DFM paper's label and splits.
BASE_CONFIG_PATH: ../../handlers/alpha360.yaml
experiment_name: mlp_csi300
qlib_init:
  provider_uri: {{ (QLIB_DATA or "~/.qlib/qlib_data/baostock") | tojson }}
task:
  model:
    class: MLP
    module_path: qlib_film.models.benchmarks
    kwargs:
      optimizer: adam
      lr: 0.002
      batch_size: 4096
      max_steps: 8000
      seed: 42
