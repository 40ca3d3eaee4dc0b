# Any optimizer by name or dotted path: optim.name=my_file.Lion. Other keys go to its constructor.
name: ???
