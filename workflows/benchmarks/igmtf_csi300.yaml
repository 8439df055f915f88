# Qlib's IGMTF, with its published Alpha360 settings, on the RSAP-DFM paper's label and splits.
BASE_CONFIG_PATH: ../../handlers/alpha360.yaml
experiment_name: igmtf_csi300
qlib_init:
  provider_uri: {{ (QLIB_DATA or "~/.qlib/qlib_data/baostock") | tojson }}
task:
  model:
    class: IGMTF
    module_path: qlib_film.models.benchmarks
    kwargs:
      d_feat: 6
      hidden_size: 64
      num_layers: 2
      n_epochs: 200
      early_stop: 20
      seed: 42
      batch_size: 800  # of the LSTM that is trained first
      lr: 0.0001
      metric: ic
