# Bundles and manifests are in the channels' unit, since a small value takes a fifth longer to cross a
# channel if their functions are not inlined.
channels_sources = files(
  'buffer_list.cpp',
  'bundle.cpp',
  'channel.cpp',
  'channel_end.cpp',
  'channel_read.cpp',
  'channel_write.cpp',
  'devices.cpp',
  'intake.cpp',
  'manifest.cpp',
  'manifest_codec.cpp',
)

offers_sources = files(
  'chunks.cpp',
  'keyed.cpp',
  'object_store.cpp',
  'offer_protocol.cpp',
  'offers.cpp',
  'receive_buffers.cpp',
)

collectives_sources = files(
  'all_to_all_rows.cpp',
  'allocating.cpp',
  'broadcast.cpp',
  'broadcast_value.cpp',
  'group_registry.cpp',
  'prologue.cpp',
  'send_recv.cpp',
)

reshard_sources = files(
  'box.cpp',
  'reshard.cpp',
  'reshard_messages.cpp',
  'reshard_plan.cpp',
  'shards.cpp',
)
