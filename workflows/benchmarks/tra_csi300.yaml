# Qlib's TRA, with its published Alpha360 settings, on the RSAP-DFM paper's label and splits.
BASE_CONFIG_PATH: ../../handlers/alpha360_qlib.yaml
experiment_name: tra_csi300
qlib_init:
  provider_uri: {{ (QLIB_DATA or "~/.qlib/qlib_data/baostock") | tojson }}
task:
  model:
    class: TRAModel
    module_path: qlib.contrib.model.pytorch_tra
    kwargs:
      model_type: RNN
      model_config: {input_size: 6, hidden_size: 64, num_layers: 2, rnn_arch: LSTM, use_attn: true, dropout: 0.0}
      tra_config: {num_states: 3, rnn_arch: LSTM, hidden_size: 32, num_layers: 1, tau: 1.0, src_info: LR_TPE}
      lr: 0.001
      n_epochs: 100
      early_stop: 20
      lamb: 1.0
      rho: 0.99
      alpha: 0.5
      transport_method: router
      pretrain: true
      seed: 42
  dataset:
    class: MTSDatasetH
    module_path: qlib.contrib.data.dataset
    kwargs:
      seq_len: 60
      input_size: 6
      num_states: 3
      horizon: 2  # the days until a label is known
      batch_size: 1024
      drop_last: true
      handler:
        kwargs:
          learn_processors: [{class: CSRankNorm, kwargs: {fields_group: label}}]
