/* Turns a draft model's choices into nodes with calibrated probabilities, and learns from which were accepted.
 *
 * A calibration is its weights, and then as many sums of squared gradients. See speculation/calibration.py.
 */
#include <math.h>

#include "forest.h"

static const double LEARNING_RATE = 0.3, GRADIENT_DECAY = 0.998, MAX_LOGIT = 30;

static void calibrate(const double *weights, int64_t width, const double *features, int64_t count, double *result) {
    double total = 1;
    for (int64_t candidate = 0; candidate < count; candidate++) {
        double logit = 0;
        for (int64_t i = 0; i < width; i++) logit += weights[i] * features[candidate * width + i];
        total += result[candidate] = exp(MIN(logit, MAX_LOGIT));
    }
    for (int64_t candidate = 0; candidate < count; candidate++) result[candidate] /= total;
}

/* Takes one gradient step on the log-likelihood of a node's candidates, of which `accepted` was right, or none if -1.
 *
 * As in AdaGrad, each weight's step is divided by the size of its recent gradients, so features need no scaling.
 */
EXPORT void specfleet_learn(double *calibration, int64_t width, const double *features, int64_t count,
                            int64_t accepted) {
    double probabilities[count], *weights = calibration, *squares = calibration + width;
    calibrate(weights, width, features, count, probabilities);
    for (int64_t i = 0; i < width; i++) {
        double gradient = 0;
        for (int64_t candidate = 0; candidate < count; candidate++)
            gradient += ((candidate == accepted) - probabilities[candidate]) * features[candidate * width + i];
        squares[i] = MAX(1, GRADIENT_DECAY * squares[i]) + gradient * gradient;
        weights[i] += LEARNING_RATE * gradient / sqrt(squares[i]);
    }
}

/* The draft's best `width` tokens at each of some rows. */
typedef struct {
    const int64_t *tokens;
    const double *probabilities;
    int64_t width;
} Choices;

/* Adds one row's choices under a node, but for those that would be less likely than `min_probability`.
 *
 * A token's features are a constant, the log of the model's probability for it, the log of the probability outside
 * the model's best tokens, and -log(1 - another proposer's probability for it).
 */
static void expand(Forest *forest, int64_t parent, Choices choices, int64_t row, const double *weights,
                   double min_probability) {
    Node *node = &forest->nodes[parent];
    const Node *hint = node->hint == NONE ? 0 : &forest->nodes[node->hint];
    double probabilities[BRANCHING + 1], edges[BRANCHING + 1], tail = 1;
    int64_t count = MIN(choices.width, BRANCHING), hinted = -1;
    for (int64_t i = 0; i < count; i++) {
        node->predicted[i] = choices.tokens[row * choices.width + i];
        tail -= probabilities[i] = choices.probabilities[row * choices.width + i];
        if (hint && hint->token == node->predicted[i]) hinted = i;
    }
    tail = MAX(tail, 1e-4);
    if (hint && hinted < 0) {
        node->predicted[count] = hint->token;
        probabilities[count] = MIN(tail, probabilities[count - 1]) / 4;
        hinted = count++;
    }
    for (int64_t i = 0; i < count; i++) {
        node->features[i][0] = 1;
        node->features[i][1] = log(MAX(probabilities[i], 1e-5));
        node->features[i][2] = log(tail);
        node->features[i][3] = i == hinted ? -log(1.001 - hint->edge_probability) : 0;
    }
    node->num_predicted = count;
    calibrate(weights, FEATURES, node->features[0], count, edges);
    for (int64_t i = 0; i < count; i++)
        if (i == hinted || node->probability * edges[i] >= min_probability)
            add_child(forest, parent, node->predicted[i], edges[i]);
}

EXPORT void specfleet_expand(Forest *forest, const int64_t *nodes, int64_t count, const int64_t *tokens,
                             const double *probabilities, int64_t width, const double *weights,
                             double min_probability) {
    Choices choices = {tokens, probabilities, width};
    for (int64_t row = 0; row < count; row++) expand(forest, nodes[row], choices, row, weights, min_probability);
}

/* Does the same below roots that have been expanded, for the levels of a beam search. See `Branches`.
 *
 * `row_nodes` has room for every row, and begins with the roots. A row whose node was too unlikely is skipped.
 */
EXPORT void specfleet_expand_beam(Forest *forest, int64_t *row_nodes, int64_t num_roots, const int64_t *sequences,
                                  int64_t levels, int64_t beam, const int64_t *parents, const int64_t *ranks,
                                  const int64_t *tokens, const double *probabilities, int64_t width,
                                  const double *weights, double min_probability) {
    Choices choices = {tokens, probabilities, width};
    int64_t row = num_roots, previous_level = 0;
    for (int64_t level = 0; level < levels; level++) {
        int64_t this_level = row;
        for (int64_t i = 0; i < sequences[level] * beam; i++, row++) {
            int64_t parent_row = level ? previous_level + i / beam * beam + parents[row] : i / beam;
            int64_t parent = row_nodes[parent_row], token = tokens[parent_row * width + ranks[row]];
            int64_t node = parent < 0 ? NONE : specfleet_find_child(forest, parent, token);
            row_nodes[row] = node == NONE ? -1 : node;
            if (node == NONE) continue;
            forest->nodes[node].slot = level * beam + i % beam;
            expand(forest, node, choices, row, weights, min_probability);
        }
        previous_level = this_level;
    }
}

/* Compares the predictions along the accepted paths with the tokens that were sampled there, and learns from them.
 *
 * For each path that began with a prediction, `results` receives its root, its hits, its trials, and the slot of each
 * tried node below the root. Returns how many values that is.
 */
EXPORT int64_t specfleet_count_trials(const Forest *forest, const int64_t *nodes, const int64_t *tokens, int64_t count,
                                      double *calibration, int64_t *results) {
    enum { ROOT, HITS, TRIALS };
    int64_t length = 0, *path = 0;
    for (int64_t i = 0; i < count; i++) {
        const Node *node = &forest->nodes[nodes[i]];
        if (!node->num_predicted) path = 0;
        else if (node->depth == 0) {
            path = results + length;
            path[ROOT] = node->owner;
            path[HITS] = path[TRIALS] = 0;
            length += 3;
        } else if (path) results[length++] = node->slot;
        if (!path) continue;
        int64_t accepted = node->num_predicted - 1;
        while (accepted >= 0 && node->predicted[accepted] != tokens[i]) accepted--;
        path[HITS] += node->predicted[0] == tokens[i];
        path[TRIALS]++;
        if (node->num_predicted >= BRANCHING) /* a chain's single token would skew the softmax */
            specfleet_learn(calibration, FEATURES, node->features[0], node->num_predicted, accepted);
    }
    return length;
}
