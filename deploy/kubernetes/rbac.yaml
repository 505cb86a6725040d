# The namespace for sandboxes, and an identity that can run them and do nothing else. Needs Kubernetes 1.30.
#
#   kubectl apply -f deploy/kubernetes/rbac.yaml
#
# Whoever may create a pod may ask for any pod, so the admission policy comes before the role.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: executor-sandboxes
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods, pods/ephemeralcontainers]
  variables:
    - name: pod
      expression: object.spec.?securityContext.orValue({})
    - name: init
      expression: object.spec.?initContainers.orValue([])
    - name: all
      expression: object.spec.containers + variables.init + object.spec.?ephemeralContainers.orValue([])
    # All but the init containers that end before the sandbox starts.
    - name: lasting
      expression: >-
        object.spec.containers + variables.init.filter(c, has(c.restartPolicy))
        + object.spec.?ephemeralContainers.orValue([])
    # On gVisor the guest starts as root, to take a user that no command has.
    - name: onGvisor
      expression: object.spec.?runtimeClassName.orValue('').matches('runsc|gvisor')
    - name: contexts
      expression: variables.all.map(c, c.?securityContext.orValue({})) + [variables.pod]
  validations:
    - message: a sandbox shares no namespace or port with its node
      expression: >-
        !object.spec.?hostNetwork.orValue(false) && !object.spec.?hostPID.orValue(false)
        && !object.spec.?hostIPC.orValue(false) && variables.all.all(c, !has(c.ports))
    - message: a sandbox has only emptyDir volumes, and no device claim
      expression: object.spec.?volumes.orValue([]).all(v, has(v.emptyDir)) && !has(object.spec.resourceClaims)
    - message: a sandbox sets automountServiceAccountToken to false
      expression: "!object.spec.?automountServiceAccountToken.orValue(true)"
    - message: a sandbox takes no variable from a Secret or a ConfigMap
      expression: >-
        variables.all.all(c, !has(c.envFrom) && c.?env.orValue([]).all(e,
        !e.?valueFrom.?secretKeyRef.hasValue() && !e.?valueFrom.?configMapKeyRef.hasValue()))
    - message: a sandbox is not privileged, and sets allowPrivilegeEscalation to false
      expression: >-
        variables.all.all(c, !c.?securityContext.?privileged.orValue(false)
        && !c.?securityContext.?allowPrivilegeEscalation.orValue(true))
    - message: a sandbox drops all capabilities, and only an init container may add NET_ADMIN
      expression: >-
        variables.all.all(c, 'ALL' in c.?securityContext.?capabilities.?drop.orValue([])
        && c.?securityContext.?capabilities.?add.orValue([]).all(name, name == 'NET_ADMIN'
        || (variables.onGvisor && name in ['SETGID', 'SETPCAP', 'SETUID'])))
        && variables.lasting.all(c, !('NET_ADMIN' in c.?securityContext.?capabilities.?add.orValue([])))
    - message: a sandbox sets runAsNonRoot, except in an init container
      expression: >-
        variables.lasting.all(c, (variables.onGvisor && c.name == 'sandbox')
        || c.?securityContext.?runAsNonRoot.orValue(variables.pod.?runAsNonRoot.orValue(false)))
    - message: a sandbox has the RuntimeDefault seccomp profile
      expression: >-
        variables.all.all(c, c.?securityContext.?seccompProfile.?type
        .orValue(variables.pod.?seccompProfile.?type.orValue('')) == 'RuntimeDefault')
    - message: a sandbox keeps the node's defaults for AppArmor, SELinux, /proc and all sysctls but its lowest port
      expression: >-
        variables.contexts.all(s, s.?appArmorProfile.?type.orValue('RuntimeDefault') == 'RuntimeDefault'
        && s.?procMount.orValue('Default') == 'Default'
        && !has(s.seLinuxOptions) && !has(s.windowsOptions))
        && variables.pod.?sysctls.orValue([]).all(s, s.name == 'net.ipv4.ip_unprivileged_port_start')
        && object.metadata.?annotations.orValue({}).all(name, !name.startsWith('container.apparmor.')
        || object.metadata.annotations[name] == 'runtime/default')
    # The kubelet would make their requests, from the node's network.
    - message: a sandbox has no probe or lifecycle hook
      expression: >-
        variables.all.all(c, !has(c.livenessProbe) && !has(c.readinessProbe) && !has(c.startupProbe)
        && !has(c.lifecycle))
    - message: a sandbox is placed by the scheduler, and has no system priority
      expression: >-
        (request.operation != 'CREATE' || !has(object.spec.nodeName))
        && !object.spec.?priorityClassName.orValue('').startsWith('system-')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: executor-sandboxes
spec:
  policyName: executor-sandboxes
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: executor-sandboxes
---
apiVersion: v1
kind: Namespace
metadata:
  name: executor-sandboxes
  labels:
    # An init container needs NET_ADMIN to delete the pod's interfaces, and no stricter level allows that.
    pod-security.kubernetes.io/enforce: privileged
---
# A sandbox has no interface. This is for any other pod made with the role, where the network plugin enforces it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: no-traffic
  namespace: executor-sandboxes
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
# The role can run a command in any pod beside the sandboxes, so its holder lives elsewhere.
apiVersion: v1
kind: Namespace
metadata:
  name: executor
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: executor
  namespace: executor
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: run-sandboxes
  namespace: executor-sandboxes
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, watch, delete]
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create, get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: run-sandboxes
  namespace: executor-sandboxes
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: run-sandboxes
subjects:
  - kind: ServiceAccount
    name: executor
    namespace: executor
