"""The parts of a pose training loop of your own: batches, YuNet, its criterion, and an epoch."""

from fitvision.nets.yunet import YuNet
from fitvision.pose.batches import PoseBatch, collate_pose_batch, move_pose_batch_to_device
from fitvision.pose.criterion import LOSS_NAMES, PoseCriterion, YuNetCriterion
from fitvision.pose.epochs import PoseTrainStats, evaluate_pose_loss, train_pose_one_epoch

__all__ = [
    "LOSS_NAMES",
    "PoseBatch",
    "PoseCriterion",
    "PoseTrainStats",
    "YuNet",
    "YuNetCriterion",
    "collate_pose_batch",
    "evaluate_pose_loss",
    "move_pose_batch_to_device",
    "train_pose_one_epoch",
]
