# RTSP over TCP and nothing else. .ci/run sets the loopback port.
logLevel: error
rtspAddress: 127.0.0.1:8554
rtspTransports: [tcp]
rtmp: false
hls: false
webrtc: false
srt: false
authInternalUsers:
  - user: tester
    pass: hunter2
    permissions: [{ action: publish }, { action: read }]
paths:
  all_others:
