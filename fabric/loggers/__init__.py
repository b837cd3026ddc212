"""Where metrics are written."""

from typing import TYPE_CHECKING

from fabric._core.config.lazy_names import import_on_first_use

if TYPE_CHECKING:
    from fabric.loggers._json import JSONLogger
    from fabric.loggers._log_queue import LogQueue as LogQueue
    from fabric.loggers._mlflow import MLFlowLogger
    from fabric.loggers._wandb import WandbLogger
    from fabric.loggers.csv_logs import CSVLogger
    from fabric.loggers.logger import Logger
    from fabric.loggers.tensorboard import TensorBoardLogger

__all__ = ["CSVLogger", "JSONLogger", "Logger", "MLFlowLogger", "TensorBoardLogger", "WandbLogger"]

import_on_first_use(
    __name__,
    {
        "CSVLogger": ".csv_logs",
        "JSONLogger": "._json",
        "LogQueue": "._log_queue",
        "Logger": ".logger",
        "MLFlowLogger": "._mlflow",
        "TensorBoardLogger": ".tensorboard",
        "WandbLogger": "._wandb",
    },
)
