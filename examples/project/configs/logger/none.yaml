# @package log
to: []
