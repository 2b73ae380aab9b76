"""The draft tree under the names that the kernel tests use."""

from specfleet_engine.scheduling.draft_tree import DraftTree


class Tree(DraftTree):
    masks = DraftTree.attention_masks
    lineage = DraftTree.path_nodes
