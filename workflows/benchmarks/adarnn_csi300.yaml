# Qlib's AdaRNN, with its published Alpha360 settings, on the RSAP-DFM paper's label and splits.
BASE_CONFIG_PATH: ../../handlers/alpha360.yaml
experiment_name: adarnn_csi300
qlib_init:
  provider_uri: {{ (QLIB_DATA or "~/.qlib/qlib_data/baostock") | tojson }}
task:
  model:
    class: ADARNN
    module_path: qlib.contrib.model.pytorch_adarnn
    kwargs:
      d_feat: 6
      hidden_size: 64
      num_layers: 2
      n_epochs: 200
      early_stop: 20
      seed: 42
      lr: 0.001
      batch_size: 800
      metric: ic  # this model's `loss` is the mean residual, which does not measure fit
