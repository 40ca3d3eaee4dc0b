scores:
  _target_: src.callbacks.scores.WriteScores
  folder: ${paths.output_dir}/scores
