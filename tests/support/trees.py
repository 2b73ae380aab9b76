"""A draft tree in plain lists, independent of the engine's arrays."""


class Tree:
    """Node 0 is the root, and a parent comes before its children."""

    def __init__(self, root_token):
        self.tokens = [root_token]
        self.parents = [-1]
        self.depths = [0]
        self.children = [{}]

    @property
    def num_drafts(self):
        return len(self.tokens) - 1

    def add(self, parent, token):
        node = self.children[parent].setdefault(token, len(self.tokens))
        if node == len(self.tokens):
            self.tokens.append(token)
            self.parents.append(parent)
            self.depths.append(self.depths[parent] + 1)
            self.children.append({})
        return node

    def path_nodes(self, node):
        """The draft nodes from the root down to `node`, without the root."""
        return [*self.path_nodes(self.parents[node]), node] if node else []

    def path_tokens(self, node):
        return tuple(self.tokens[each] for each in self.path_nodes(node))

    def attention_masks(self):
        return [sum(1 << (each - 1) for each in self.path_nodes(node)) for node in range(1, len(self.tokens))]


def split_trees(trees):
    """A `Tree` for each sequence of the engine's `DraftTrees`."""
    split = []
    for root, size in zip(trees.roots.tolist(), trees.sizes.tolist(), strict=True):
        split.append(Tree(trees.tokens.item(root)))
        for row in range(root + 1, root + size):
            split[-1].add(trees.parents.item(row) - root, trees.tokens.item(row))
    return split
