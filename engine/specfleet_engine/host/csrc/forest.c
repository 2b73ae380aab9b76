/* Builds draft trees, lays out the chosen nodes for the target's pass, and verifies them. */
#include "forest.h"

static void init_node(Node *node, int64_t token, int64_t parent, int64_t owner, int64_t depth) {
    node->token = token;
    node->parent = parent;
    node->owner = owner;
    node->depth = depth;
    node->hint = node->first_child = node->next_sibling = NONE;
    node->slot = node->num_predicted = 0;
    node->edge_probability = node->probability = 1;
}

EXPORT void specfleet_plant(Forest *forest, const int64_t *root_tokens) {
    for (int64_t root = 0; root < forest->num_roots; root++)
        init_node(&forest->nodes[root], root_tokens[root], root, root, 0);
}

EXPORT int64_t specfleet_find_child(const Forest *forest, int64_t parent, int64_t token) {
    int64_t child = forest->nodes[parent].first_child;
    while (child != NONE && forest->nodes[child].token != token) child = forest->nodes[child].next_sibling;
    return child;
}

static void update_probabilities(Node *nodes, int64_t node) {
    nodes[node].probability = nodes[nodes[node].parent].probability * nodes[node].edge_probability;
    for (int64_t child = nodes[node].first_child; child != NONE; child = nodes[child].next_sibling)
        update_probabilities(nodes, child);
}

int64_t add_child(Forest *forest, int64_t parent, int64_t token, double edge_probability) {
    Node *nodes = forest->nodes;
    int64_t child = specfleet_find_child(forest, parent, token);
    if (child == NONE) {
        child = forest->size++;
        init_node(&nodes[child], token, parent, nodes[parent].owner, nodes[parent].depth + 1);
        nodes[child].next_sibling = nodes[parent].first_child;
        nodes[parent].first_child = child;
    }
    nodes[child].edge_probability = edge_probability;
    update_probabilities(nodes, child);
    return child;
}

EXPORT int64_t specfleet_add_hint(Forest *forest, int64_t parent, int64_t token, double edge_probability) {
    int64_t child = add_child(forest, parent, token, edge_probability);
    int64_t *hint = &forest->nodes[parent].hint;
    if (*hint == NONE || edge_probability > forest->nodes[*hint].edge_probability) *hint = child;
    return child;
}

/* The arrays of a `DraftTrees` that have an entry for each row. */
enum { NODES, RANKS, OWNERS, OFFSETS, TOKENS, DEPTHS, PARENTS, MASKS };

/* Lays out the roots and the `ranked` draft nodes tree by tree. `trees` receives each one's size, then its first row. */
EXPORT void specfleet_arrange(Forest *forest, const int64_t *ranked, int64_t count, int64_t *trees, int64_t *table) {
    int64_t num_roots = forest->num_roots, rows = num_roots + count;
    int64_t *sizes = trees, *root_rows = trees + num_roots, (*columns)[rows] = (void *)table;
    for (int64_t root = 0; root < num_roots; root++) sizes[root] = 1;
    for (int64_t rank = 0; rank < count; rank++) sizes[forest->nodes[ranked[rank]].owner]++;
    for (int64_t root = 0, row = 0; root < num_roots; root++) {
        root_rows[root] = row;
        row += sizes[root];
        sizes[root] = 0; /* it grows again as the tree's rows are filled */
    }
    for (int64_t rank = -num_roots; rank < count; rank++) {
        int64_t index = rank < 0 ? rank + num_roots : ranked[rank];
        Node *node = &forest->nodes[index];
        int64_t offset = sizes[node->owner]++;
        int64_t row = node->row = root_rows[node->owner] + offset;
        int64_t parent_row = forest->nodes[node->parent].row;
        columns[NODES][row] = index;
        columns[RANKS][row] = rank;
        columns[OWNERS][row] = node->owner;
        columns[OFFSETS][row] = offset;
        columns[TOKENS][row] = node->token;
        columns[DEPTHS][row] = node->depth;
        columns[PARENTS][row] = parent_row;
        /* A tree that is too large for its masks is cut down before it is used. */
        columns[MASKS][row] = offset && offset < 64 ? columns[MASKS][parent_row] | (int64_t)1 << (offset - 1) : 0;
    }
}

/* Walks each tree from its root, for as long as a usable child holds the token that was sampled at its parent.
 *
 * Returns how many rows the paths have in all.
 */
EXPORT int64_t specfleet_accept(const int64_t *table, int64_t rows, const int64_t *sampled, const uint8_t *usable,
                                int64_t *path_rows, int64_t *lengths) {
    const int64_t(*columns)[rows] = (const void *)table;
    int64_t count = 0, last = -1; /* the end of the current tree's path so far */
    for (int64_t row = 0; row < rows; row++) {
        int64_t *length = &lengths[columns[OWNERS][row]];
        if (columns[OFFSETS][row] == 0) *length = 0;
        else if (columns[PARENTS][row] != last || columns[TOKENS][row] != sampled[last]) continue;
        if (!usable[row]) continue;
        path_rows[count++] = last = row;
        ++*length;
    }
    return count;
}
