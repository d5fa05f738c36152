package hosts

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

var oneBackend = []lab.Firewall{lab.IPTablesNFT}

// Fedora and RHEL keep the stock plugins in the second directory of Nomad's default cni_path.
func TestNomadDefaultPluginPath(t *testing.T) {
	on(t, oneBackend, func(h *host) {
		h.Sh(`rm -rf /usr/libexec/cni; mkdir -p /usr/libexec/cni`)
		equal(h, "cni_path while the second is empty", strings.Join(h.installDropIn(), ":"), "/opt/cni/drop-in:/opt/cni/bin")
		h.Sh(`cd /opt/cni/bin; for plugin in *; do case $plugin in nomad-*) ;; *) mv $plugin /usr/libexec/cni/;; esac; done`)
		path := h.installDropIn()
		equal(h, "cni_path", strings.Join(path, ":"), "/opt/cni/drop-in:/opt/cni/bin:/usr/libexec/cni")
		apps := h.Shipped("bridge")
		h.operate("init")
		h.healthy()

		n := h.startNomad(agent.Config{CNIPath: path}, apps)
		for port, mode := range map[int]string{8081: "cni/apps", 8082: "bridge"} {
			alloc := n.place(withPort(agent.Job(fmt.Sprint("job", port), mode, 1), port))
			n.recorded(alloc)
			n.client.Netns(alloc.ID).Serve(lab.Port)
			h.LAN.Reaches(lab.HostV4, port, alloc.ID)
		}
		h.healthy()
	})
}

func TestNomadLowersNetworkNames(t *testing.T) {
	on(t, oneBackend, func(h *host) {
		capitals := h.Network("Apps")
		n := h.startNomad(agent.Config{}, capitals)
		n.server.Submit(agent.Job("web", "cni/Apps", 1))
		agent.Wait(h.Host, func() error {
			allocs, err := n.server.Allocs("web")
			if len(allocs) == 0 || allocs[0].ClientStatus != "failed" {
				return errors.Join(err, fmt.Errorf("Nomad has not failed the job:\n%s", agent.Describe(allocs...)))
			}
			return nil
		})
		found := h.finds("conflist-unloadable")
		equal(h, "the severity", found.Severity, "error")
		contains(h, found.Fix, `"apps"`)

		// Other runtimes take the name as it is.
		h.Must(os.WriteFile("/etc/cni/net.d/Apps.conflist", capitals.List.Bytes, 0o644))
		h.healthy("--config-dir", "/etc/cni/net.d")
	})
}
