"""One module or package for each `mq COMMAND`. `mq.cli.app` lists them."""
