/* Chooses the draft nodes with the largest gain. speculation/sizing.py gives the rule. */
#include <math.h>
#include <stdlib.h>

#include "forest.h"

/* A `CostCurve`, as `pack` gives it. */
typedef struct {
    double count, slowdown, key_s, pair_s;
    struct { double tokens, seconds; } points[];
} Curve;

static double pass_seconds(const Curve *curve, double tokens, double keys, double pairs) {
    int64_t i = 0;
    while (i + 2 < curve->count && curve->points[i + 1].tokens <= tokens) i++;
    double fraction = (tokens - curve->points[i].tokens) / (curve->points[i + 1].tokens - curve->points[i].tokens);
    double matmul_s = fraction > 1 ? curve->points[i + 1].seconds * tokens / curve->points[i + 1].tokens
                                   : curve->points[i].seconds * (1 - fraction) + curve->points[i + 1].seconds * fraction;
    return curve->slowdown * (matmul_s + curve->key_s * keys + curve->pair_s * pairs);
}

/* What a step's nodes cost, and what they are worth. */
typedef struct {
    const Curve *target;
    const double *token_values; /* for each sequence */
    int64_t known_tokens, mean_context_len, max_nodes;
    int64_t fixed; /* whether every node is taken, whatever it costs */
    double node_host_s, sequence_host_s, tokens_per_s, min_probability, spare_s;
} Prices;

/* What so many nodes add to the step. */
EXPORT double specfleet_verify_seconds(const Prices *prices, int64_t nodes) {
    double with_nodes_s = pass_seconds(prices->target, prices->known_tokens + nodes, 0, prices->mean_context_len * nodes);
    return with_nodes_s - pass_seconds(prices->target, prices->known_tokens, 0, 0) + prices->node_host_s * nodes;
}

typedef struct {
    double value;
    int64_t index;
} Candidate;

/* Best first. A parent is at least as likely as its children and has a lower index, so it comes before them. */
static int compare(const void *a, const void *b) {
    const Candidate *x = a, *y = b;
    return x->value != y->value ? (x->value < y->value ? 1 : -1) : (x->index > y->index) - (x->index < y->index);
}

static int64_t list_nodes(const Prices *prices, const Forest *forest, Candidate *candidates) {
    int64_t count = 0;
    for (int64_t index = forest->num_roots; index < forest->size; index++) {
        const Node *node = &forest->nodes[index];
        if (node->probability >= prices->min_probability)
            candidates[count++] = (Candidate){node->probability * prices->token_values[node->owner], index};
    }
    return count;
}

/* Sorts the candidates, and returns how many of them give the largest gain within the time that is left. */
static int64_t take_best(const Prices *prices, Candidate *candidates, int64_t count, double drafting_s, double *gain) {
    qsort(candidates, count, sizeof *candidates, compare);
    int64_t best = 0;
    double total = 0, verify_s = 0;
    *gain = 0;
    for (int64_t taken = 1; taken <= MIN(count, prices->max_nodes); taken++) {
        verify_s = fmax(verify_s, specfleet_verify_seconds(prices, taken)); /* a noisy curve may fall */
        if (drafting_s + verify_s > prices->spare_s) break;
        total += candidates[taken - 1].value;
        if (prices->fixed || total - prices->tokens_per_s * verify_s >= *gain) {
            *gain = total - prices->tokens_per_s * verify_s;
            best = taken;
        }
    }
    return best;
}

/* Selects among the forest's nodes and some that are only `expected`, which are numbered after them.
 *
 * `candidates` has room for all. Returns how many of its first entries are chosen.
 */
EXPORT int64_t specfleet_select(const Prices *prices, const Forest *forest, const double *expected,
                                int64_t num_expected, double drafting_s, Candidate *candidates, double *gain) {
    int64_t count = list_nodes(prices, forest, candidates);
    for (int64_t i = 0; i < num_expected; i++) candidates[count++] = (Candidate){expected[i], forest->size + i};
    return take_best(prices, candidates, count, drafting_s, gain);
}

/* The share of its misses in which a draft's second choice is right, fitted to SmolLM2-135M drafting for the 1.7B. */
static const double SECOND_CHOICE_RATE = 0.3;

/* Adds levels of a beam search for as long as the nodes expected of them would pay for their draft pass.
 *
 * Each array but `candidates` has an entry for each sequence, and `candidates` has room for the forest and two nodes for
 * each level of each sequence. Fills in `depths`, and returns the time of the passes.
 */
EXPORT double specfleet_choose_depths(const Prices *prices, const Forest *forest, const Curve *draft, int64_t beam,
                                      const double *rates, const double *net_rates, const int64_t *max_depths,
                                      const int64_t *contexts, Candidate *candidates, int64_t *depths) {
    int64_t sequences = forest->num_roots, count = list_nodes(prices, forest, candidates);
    double drafting_s = 0, gain, probabilities[sequences], coverage[sequences];
    take_best(prices, candidates, count, 0, &gain);
    for (int64_t i = 0; i < sequences; i++) {
        probabilities[i] = net_rates[i]; /* that the first choice at the next level is accepted */
        depths[i] = 0;
    }
    for (int64_t level = 1;; level++) {
        for (int64_t i = 0; i < sequences; i++) coverage[i] = 0;
        for (const Node *node = forest->nodes + sequences; node < forest->nodes + forest->size; node++)
            if (node->depth == level && node->probability >= prices->min_probability)
                coverage[node->owner] += node->probability;
        int64_t deepening = 0, keys = 0;
        for (int64_t i = 0; i < sequences; i++) {
            if (level > max_depths[i] || probabilities[i] < prices->min_probability) continue;
            double second_rate = (1 - rates[i]) * SECOND_CHOICE_RATE;
            double first = probabilities[i] * (1 - coverage[i]), second = first / rates[i] * second_rate;
            int64_t index = -(level * sequences + i);
            candidates[count++] = (Candidate){first * prices->token_values[i], index};
            if (second >= prices->min_probability)
                candidates[count++] = (Candidate){second * prices->token_values[i], index};
            probabilities[i] *= beam > 1 ? rates[i] + second_rate : rates[i];
            deepening++;
            keys += contexts[i];
        }
        if (!deepening) return drafting_s;
        int64_t rows = level > 1 ? beam : 1;
        double level_s = pass_seconds(draft, deepening * rows, keys, keys * rows), deeper_gain;
        if (level == 1) level_s += deepening * prices->sequence_host_s;
        int64_t taken = take_best(prices, candidates, count, drafting_s + level_s, &deeper_gain);
        if (deeper_gain - gain <= prices->tokens_per_s * level_s) return drafting_s;
        gain = deeper_gain;
        drafting_s += level_s;
        for (int64_t i = 0; i < taken; i++)
            if (-candidates[i].index / sequences == level) depths[-candidates[i].index % sequences] = level;
    }
}
