/* Decodes any head that `onnxrep caffe --cut-head` describes in its header, and runs NMS. C99, with libm.

       cc -O2 -c postprocess.c -I OUT_DIR                  for OUT_DIR/detector.h
       cc -O2 -c postprocess.c -include OUT_DIR/NAME.h     for any other name
*/
#ifndef ONNXREP_HEAD_H
#include "detector.h"
#endif
#include "postprocess.h"

#include <math.h>
#include <stddef.h>

#define ONE 4096.0f /* in 20.12 fixed point */
#define IS_ANCHORED (HEAD_FORM != HEAD_DISTRIBUTION)
#define CANDIDATES_PER_CELL (IS_ANCHORED ? HEAD_ANCHORS_PER_LEVEL : 1)
#define FIRST_CLASS (IS_ANCHORED ? 5 : 4 * HEAD_BINS)
#define OBJECTNESS 4

/* One candidate's fields, which lie a plane apart. */
typedef struct {
    const int32_t *first;
    ptrdiff_t step;
} fields;

static int32_t raw(fields from, int index) { return from.first[index * from.step]; }

static float sigmoid(int32_t logit) { return 1.0f / (1.0f + expf(logit / -ONE)); }

static fields fields_at(const nnie_blob *blob, int channel, int row, int column) {
    ptrdiff_t row_step = blob->stride / (int)sizeof(int32_t), plane_step = row_step * blob->height;
    return (fields){blob->data + channel * plane_step + row * row_step + column, plane_step};
}

/* A score is a product of sigmoids, so no logit below this can reach it. Most cells end at that integer comparison. */
static int32_t least_logit(float score) {
    if (score <= 0.0f) return INT32_MIN;
    score = fminf(score, 0.999f);
    return (int32_t)floorf(logf(score / (1.0f - score)) * ONE) - 1;
}

#if IS_ANCHORED
static float growth(int32_t logit) {
    if (HEAD_FORM == HEAD_EXPONENTIAL) return expf(fminf(logit / ONE, 30.0f));
    float doubled = 2.0f * sigmoid(logit);
    return doubled * doubled;
}

static detection decode_box(fields box, int level, int anchor, int row, int column) {
    float x = (column + 0.5f + (sigmoid(raw(box, 0)) - 0.5f) * head_reach[level]) * head_strides[level];
    float y = (row + 0.5f + (sigmoid(raw(box, 1)) - 0.5f) * head_reach[level]) * head_strides[level];
    float half_width = growth(raw(box, 2)) * head_anchors[level][anchor][0] / 2.0f;
    float half_height = growth(raw(box, 3)) * head_anchors[level][anchor][1] / 2.0f;
    return (detection){x - half_width, y - half_height, x + half_width, y + half_height, 0.0f, 0, 0};
}
#else
/* The mean of one side's distribution, in cells. */
static float distance(fields box, int side) {
    if (HEAD_BINS == 1) return raw(box, side) / ONE;
    float peak = -INFINITY, total = 0.0f, moment = 0.0f;
    for (int bin = 0; bin < HEAD_BINS; bin++) peak = fmaxf(peak, raw(box, side * HEAD_BINS + bin) / ONE);
    for (int bin = 0; bin < HEAD_BINS; bin++) {
        float weight = expf(raw(box, side * HEAD_BINS + bin) / ONE - peak);
        total += weight;
        moment += weight * bin;
    }
    return moment / total;
}

static detection decode_box(fields box, int level, int anchor, int row, int column) {
    (void)anchor;
    float x = column + 0.5f, y = row + 0.5f, stride = head_strides[level];
    return (detection){(x - distance(box, 0)) * stride, (y - distance(box, 1)) * stride,
                       (x + distance(box, 2)) * stride, (y + distance(box, 3)) * stride, 0.0f, 0, 0};
}
#endif

/* The best candidates so far, with the worst of them at the root. */
typedef struct {
    detection *items;
    int count, capacity;
} heap;

static int is_worse(const detection *a, const detection *b) {
    return a->score != b->score ? a->score < b->score : a->order > b->order;
}

static void replace_worst(heap *best, detection item) {
    int at = 0;
    for (int child = 1; child < best->count; at = child, child = 2 * at + 1) {
        if (child + 1 < best->count && is_worse(&best->items[child + 1], &best->items[child])) child++;
        if (!is_worse(&best->items[child], &item)) break;
        best->items[at] = best->items[child];
    }
    best->items[at] = item;
}

static void offer(heap *best, detection item) {
    if (best->count < best->capacity) {
        int at = best->count++;
        for (; at > 0 && is_worse(&item, &best->items[(at - 1) / 2]); at = (at - 1) / 2)
            best->items[at] = best->items[(at - 1) / 2];
        best->items[at] = item;
    } else if (best->count > 0 && is_worse(&best->items[0], &item)) {
        replace_worst(best, item);
    }
}

static void sort_best_first(heap best) {
    while (best.count > 1) {
        detection worst = best.items[0];
        best.count--;
        replace_worst(&best, best.items[best.count]);
        best.items[best.count] = worst;
    }
}

static void collect_level(const nnie_blob *blobs, int level, float min_score, heap *best, int *order) {
    const int32_t least = least_logit(min_score);
    for (int anchor = 0; anchor < CANDIDATES_PER_CELL; anchor++) {
        int channel = anchor * (FIRST_CLASS + HEAD_CLASSES);
        int class_channel = HEAD_OUTPUTS_PER_LEVEL == 1 ? channel + FIRST_CLASS : 0;
        for (int row = 0; row < blobs->height; row++) {
            for (int column = 0; column < blobs->width; column++) {
                fields box = fields_at(blobs, channel, row, column);
                if (IS_ANCHORED && raw(box, OBJECTNESS) < least) continue;

                fields classes = fields_at(blobs + HEAD_OUTPUTS_PER_LEVEL - 1, class_channel, row, column);
                int label = 0;
                for (int other = 1; other < HEAD_CLASSES; other++)
                    if (raw(classes, other) > raw(classes, label)) label = other;
                if (raw(classes, label) < least) continue;

                float score = sigmoid(raw(classes, label)) * (IS_ANCHORED ? sigmoid(raw(box, OBJECTNESS)) : 1.0f);
                if (score < min_score) continue;
                detection item = decode_box(box, level, anchor, row, column);
                item.score = score;
                item.label = label;
                item.order = (*order)++;
                offer(best, item);
            }
        }
    }
}

static float area(const detection *box) { return (box->right - box->left) * (box->bottom - box->top); }

static int overlap(const detection *a, const detection *b, float max_iou) {
    float width = fminf(a->right, b->right) - fmaxf(a->left, b->left);
    float height = fminf(a->bottom, b->bottom) - fmaxf(a->top, b->top);
    return width > 0.0f && height > 0.0f && width * height > max_iou * (area(a) + area(b) - width * height);
}

static int suppress(detection *sorted, int count, float max_iou) {
    int kept = 0;
    for (int next = 0; next < count; next++) {
        int is_beaten = 0;
        for (int better = 0; better < kept && !is_beaten; better++)
            is_beaten = sorted[better].label == sorted[next].label && overlap(&sorted[better], &sorted[next], max_iou);
        if (!is_beaten) sorted[kept++] = sorted[next];
    }
    return kept;
}

int find_objects(const nnie_blob *blobs, float min_score, float max_iou, detection *found, int capacity) {
    heap best = {found, 0, capacity};
    int order = 0;
    for (int level = 0; level < HEAD_LEVELS; level++)
        collect_level(blobs + level * HEAD_OUTPUTS_PER_LEVEL, level, min_score, &best, &order);
    sort_best_first(best);
    return suppress(found, best.count, max_iou);
}
