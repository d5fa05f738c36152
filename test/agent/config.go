package agent

import (
	"cmp"
	"fmt"
	"net"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/hashicorp/nomad/api"
)

// Config describes an agent. The zero value is a lone server, or a client, on
// the sandbox's own host.
type Config struct {
	// Name is the node's name: by default "server" or "client".
	Name string
	// Machine defaults to the sandbox's own host.
	Machine *Machine
	// Address is the one that other agents use: by default 127.0.0.1. HTTP is
	// always served on 127.0.0.1 too.
	Address string
	// HTTPPort defaults to 4646, or 5646 for a client on its server's machine.
	HTTPPort int
	// HCL is a further configuration file, which Nomad merges over the others.
	HCL string
	// Token is sent with the requests of Agent.API.
	Token string
	// TLS makes Agent.API speak HTTPS. The agent's own tls block goes in HCL.
	TLS *api.TLSConfig

	// Peers, for a server, holds the addresses of all servers, its own included.
	Peers []string

	// Interface is a client's network_interface: by default lo.
	Interface string
	// CNIPath is a client's cni_path: by default the host's Path.
	CNIPath []string
	// Conflists holds the text of each of a client's conflists.
	Conflists []string
	// Docker, if set, is the socket of a dockerd in the sandbox, which has PauseImage.
	Docker string
	// Consul, if set, is the HTTP address of a Consul agent in the sandbox.
	Consul string
}

// Patient is the HCL that keeps a server from giving up on a client that restarts, or is slow on a busy machine.
const Patient = "server { heartbeat_grace = \"10m\" }\n"

// PauseImage is the image that holds a Docker allocation's network namespace.
const PauseImage = "pause:1"

// hermeticHCL keeps an agent from looking for anything outside the sandbox.
func (a *Agent) hermeticHCL() string {
	unseen := "env_aws,env_gce,env_azure,env_digitalocean,vault"
	if a.Consul == "" {
		unseen += ",consul"
	}
	return fmt.Sprintf(`
disable_update_check = true
consul {
  address          = %q
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}
client {
  options = {
    "fingerprint.denylist" = %q
    "driver.allowlist"     = %q
  }
}
`, cmp.Or(a.Consul, "127.0.0.1:8500"), unseen, strings.Join(a.drivers(), ","))
}

func (a *Agent) drivers() []string {
	if a.Docker != "" {
		return []string{"raw_exec", "docker"}
	}
	return []string{"raw_exec"}
}

func (a *Agent) baseHCL() string {
	return fmt.Sprintf(`
name      = %q
data_dir  = %q
bind_addr = "0.0.0.0"
ports { http = %d }
advertise {
  http = %[4]q
  rpc  = %[4]q
  serf = %[4]q
}
`, a.Name, filepath.Join(a.Dir, "data"), a.HTTPPort, a.Address)
}

func (a *Agent) serverHCL() string {
	join := ""
	if len(a.Peers) > 1 {
		join = fmt.Sprintf("server_join {\n retry_join = %s\n retry_interval = \"250ms\"\n}", list(a.Peers))
	}
	return fmt.Sprintf("server {\n enabled = true\n bootstrap_expect = %d\n %s\n}\n", max(1, len(a.Peers)), join)
}

func (a *Agent) clientHCL() string {
	var servers []string
	for _, server := range a.servers {
		servers = append(servers, net.JoinHostPort(server.Address, "4647"))
	}
	// The resources are overstated so that placement does not depend on the
	// machine, and the collector's limits so that it does not depend on its disk.
	return fmt.Sprintf(`
client {
  enabled                  = true
  servers                  = %s
  network_interface        = %q
  cni_path                 = %q
  cni_config_dir           = %q
  cpu_total_compute        = 20000
  memory_total_mb          = 20000
  gc_max_allocs            = 1000
  gc_disk_usage_threshold  = 100
  gc_inode_usage_threshold = 100
}
plugin "raw_exec" {
  config { enabled = true }
}
`, list(servers), cmp.Or(a.Interface, "lo"), strings.Join(a.CNIPath, ":"), a.ConfDir()) + a.dockerHCL()
}

func (a *Agent) dockerHCL() string {
	if a.Docker == "" {
		return ""
	}
	return fmt.Sprintf(`
plugin "docker" {
  config {
    endpoint    = %q
    infra_image = %q
    gc { image = false }
  }
}
`, "unix://"+a.Docker, PauseImage)
}

func list(items []string) string {
	quoted := make([]string, len(items))
	for i, item := range items {
		quoted[i] = strconv.Quote(item)
	}
	return "[" + strings.Join(quoted, ", ") + "]"
}
