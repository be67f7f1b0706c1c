"""MoCo v2 (Chen et al., 2020): contrastive learning against a queue of keys from a momentum encoder."""

import keras
import tensorflow as tf

import expkit
from expkit.augment.views import SimclrViews
from expkit.parameters import AugmentFactory, Fraction, ModelFactory, PositiveFloat, PositiveInt


class Networks(keras.Model):
    def __init__(self, make_encoder, shape, width, queue_size):
        super().__init__()
        self.encoder = make_encoder(shape)
        self.query, self.key = self._projected(self.encoder, width), self._projected(make_encoder(shape), width)
        self.key.set_weights(self.query.get_weights())
        self.queue = self.add_weight(shape=(queue_size, width), initializer="random_normal", trainable=False)
        self.built = True

    def _projected(self, encoder, width):
        head = [keras.layers.Dense(2 * width, "relu"), keras.layers.Dense(width, dtype="float32")]
        return keras.Sequential([keras.Input(encoder.input.shape[1:]), encoder, *head])


@expkit.register("task", "moco")
class Moco(expkit.Task):
    loss_spans_batch = True

    def __init__(
        self,
        encoder: ModelFactory,
        views: AugmentFactory = SimclrViews,
        queue_size: PositiveInt = 512,
        momentum: Fraction = 0.99,
        temperature: PositiveFloat = 0.2,
    ):
        self.encoder, self.views, self.queue_size = encoder, views(), queue_size
        self.momentum, self.temperature = momentum, temperature

    def build(self, data):
        self.shape = data.features["image"].shape
        return Networks(self.encoder, self.shape, 64, self.queue_size)

    def declare_updates(self, model):
        return [expkit.Update("contrastive", self.loss, trains=model.query)]

    def loss(self, model, batch, step):
        first, second = (self.views.view(batch["image"], self.shape[:2], step.random.fork(i)) for i in range(2))
        queries = tf.math.l2_normalize(model.query(first, training=True), axis=1)
        keys = tf.stop_gradient(tf.math.l2_normalize(model.key(second, training=True), axis=1))
        queue = tf.math.l2_normalize(tf.convert_to_tensor(model.queue.value), axis=1)
        positive = tf.reduce_sum(queries * keys, axis=1, keepdims=True)
        logits = tf.concat([positive, tf.matmul(queries, queue, transpose_b=True)], axis=1) / self.temperature
        # Every replica must assign the same queue, so each takes the keys of all.
        all_keys = tf.distribute.get_replica_context().all_gather(keys, axis=0)
        model.queue.assign(tf.concat([all_keys, queue], axis=0)[: self.queue_size])
        return -tf.reduce_mean(tf.nn.log_softmax(logits)[:, 0]), {}

    def after_update(self, model, step):
        for key, query in zip(model.key.trainable_weights, model.query.trainable_weights, strict=True):
            key.assign(self.momentum * key.value + (1 - self.momentum) * query.value)

    def serve(self, model, inputs):
        return {"features": model.encoder(tf.cast(inputs["image"], tf.float32) / 255, training=False)}
