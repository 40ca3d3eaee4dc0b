name: Constant
