# The rights of each node's agent, for the cluster network, its policy, service names and answering nomad-bridge.
namespace "*" {
  capabilities = ["read-job"]
}

namespace "default" {
  capabilities = ["read-job"]

  variables {
    path "nomad-bridge-cni/*" { capabilities = ["read", "write"] }
    path "nomad-bridge-cni/_services/*" { capabilities = ["read", "write", "destroy"] }
    path "nomad-bridge-cni/_tool/*" { capabilities = ["read", "write", "destroy"] }
    path "network/policy" { capabilities = ["read"] }
  }
}

# To free the subnet of a node that Nomad has forgotten.
node { policy = "read" }
