apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication:
  anonymous: { enabled: false }
  webhook: { enabled: false }
  x509: { clientCAFile: certificate.pem }
authorization: { mode: AlwaysAllow }
maxPods: 110
podPidsLimit: 1024
kubeAPIQPS: 500
kubeAPIBurst: 1000
eventRecordQPS: 500
eventBurst: 1000
registryPullQPS: 0
serializeImagePulls: false
resolvConf: ""
# The machine is not the cluster's own: leave its settings alone, and take no action on its load.
failSwapOn: false
makeIPTablesUtilChains: false
oomScoreAdj: 0
enforceNodeAllocatable: []
evictionHard: {}
imageGCHighThresholdPercent: 100
volumePluginDir: /var/lib/kubelet/volume-plugins
