# Qlib's TCTS, with its published Alpha360 settings, on the RSAP-DFM paper's label and splits.
BASE_CONFIG_PATH: ../../handlers/alpha360_qlib.yaml
experiment_name: tcts_csi300
qlib_init:
  provider_uri: {{ (QLIB_DATA or "~/.qlib/qlib_data/baostock") | tojson }}
task:
  model:
    class: TCTS
    module_path: qlib.contrib.model.pytorch_tcts
    kwargs:
      d_feat: 6
      hidden_size: 64
      num_layers: 2
      n_epochs: 200
      early_stop: 20
      seed: 42
      dropout: 0.3
      batch_size: 800
      fore_lr: 0.002
      weight_lr: 0.002
      steps: 3
      output_dim: 3
      target_label: 0
      lowest_valid_performance: 1000000  # below its loss, TCTS retrains without end
  dataset:
    kwargs:
      handler:
        kwargs:
          label:
            - Ref($open, -2) / Ref($open, -1) - 1
            - Ref($open, -3) / Ref($open, -1) - 1
            - Ref($open, -4) / Ref($open, -1) - 1
