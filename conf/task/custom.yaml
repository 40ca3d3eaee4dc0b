# Your own trainer.Task: task.name=my_task.MyTask. Other keys go to its constructor.
name: ???
