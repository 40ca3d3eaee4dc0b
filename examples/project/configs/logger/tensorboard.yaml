# @package log
to: [tensorboard]
