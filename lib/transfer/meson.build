bundles_sources = files(
  'bundle.cpp',
  'devices.cpp',
  'intake.cpp',
  'landing.cpp',
  'manifest.cpp',
  'manifest_codec.cpp',
  'offers.cpp',
  'parcels.cpp',
  'protocol.cpp',
)

channels_sources = files(
  'channel.cpp',
  'channel_end.cpp',
  'channel_read.cpp',
  'channel_write.cpp',
  'object_store.cpp',
)

collectives_sources = files(
  'allocating.cpp',
  'broadcast.cpp',
  'group_registry.cpp',
  'opening.cpp',
)
