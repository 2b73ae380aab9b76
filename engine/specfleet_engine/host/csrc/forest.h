/* The draft trees of a batch. scheduling/draft_forest.py owns the memory, and makes room before each call. */
#pragma once

#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum {
    BRANCHING = 4,  /* the tokens that a draft model predicts at a node */
    FEATURES = 4,   /* of each of those, for calibration */
    NONE = 0,       /* as a child or a sibling. Node 0 is a root, so it is neither */
};

typedef struct {
    int64_t token;
    int64_t parent; /* a root is its own */
    int64_t owner;  /* the index in the batch of its sequence, which is also its root */
    int64_t depth;
    int64_t hint;          /* the likeliest child that a proposer other than the draft has added */
    int64_t slot;          /* in the draft's KV, counted from the end of the known tokens */
    int64_t num_predicted; /* 0 until the draft has run on it */
    double edge_probability; /* that it is accepted if its parent is */
    double probability;      /* that it is accepted */
    int64_t first_child, next_sibling;
    int64_t row;                      /* in the trees that were last arranged */
    int64_t predicted[BRANCHING + 1]; /* the draft's choices, best first, and the hint if it is none of them */
    double features[BRANCHING + 1][FEATURES];
} Node;

_Static_assert(sizeof(Node) == 37 * 8, "library.py has the length of a node");

typedef struct {
    Node *nodes;
    int64_t num_roots, size;
} Forest;

/* Adds a child and returns it. If it exists already, only its probability is replaced. */
int64_t add_child(Forest *forest, int64_t parent, int64_t token, double edge_probability);

EXPORT int64_t specfleet_find_child(const Forest *forest, int64_t parent, int64_t token);
