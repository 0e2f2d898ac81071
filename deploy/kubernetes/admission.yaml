# RBAC's patch covers a whole object, a pod's image included. This holds the controller to the fields that it writes.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: sandmesh-kube
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], resources: [pods], operations: [UPDATE]}
      - {apiGroups: [agents.x-k8s.io], apiVersions: ["*"], resources: [sandboxes], operations: [UPDATE]}
  matchConditions:
    - name: controller
      expression: request.userInfo.username == 'system:serviceaccount:sandmesh:sandmesh-kube'
  variables:
    - {name: own, expression: "['sandmesh.id', 'sandmesh.urls', 'sandmesh.app_id', 'sandmesh.error']"}
    - {name: before, expression: "dyn(oldObject.metadata).?annotations.orValue({})"}
    - {name: after, expression: "dyn(object.metadata).?annotations.orValue({})"}
  validations:
    - message: sandmesh-kube may change nothing in a spec but a Sandbox's operatingMode
      expression: >-
        dyn(object.spec).all(k, k == 'operatingMode' || dyn(object.spec)[?k] == dyn(oldObject.spec)[?k]) &&
        dyn(oldObject.spec).all(k, k == 'operatingMode' || k in dyn(object.spec))
    - message: sandmesh-kube may change only its own annotations
      expression: >-
        variables.after.all(k, k in variables.own || variables.after[?k] == variables.before[?k]) &&
        variables.before.all(k, k in variables.own || k in variables.after)
    - message: sandmesh-kube may not change labels, owners or finalizers
      expression: >-
        ['labels', 'ownerReferences', 'finalizers'].all(k, dyn(object.metadata)[?k] == dyn(oldObject.metadata)[?k])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: sandmesh-kube
spec:
  policyName: sandmesh-kube
  validationActions: [Deny]
