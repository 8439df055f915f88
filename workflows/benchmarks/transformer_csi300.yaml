# Qlib's Transformer, with its published Alpha360 settings, on the RSAP-DFM paper's label and splits.
BASE_CONFIG_PATH: ../../handlers/alpha360.yaml
experiment_name: transformer_csi300
qlib_init:
  provider_uri: {{ (QLIB_DATA or "~/.qlib/qlib_data/baostock") | tojson }}
task:
  model:
    class: TransformerModel
    module_path: qlib.contrib.model.pytorch_transformer
    kwargs:
      d_feat: 6
      n_epochs: 100
      early_stop: 5
      seed: 42
      batch_size: 2048
