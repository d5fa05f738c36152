package hosts

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

const consulAddress = "127.0.0.1:8500"

func consulBinary() string { return filepath.Join(lab.Root(), "build/consul/bin/consul") }

// startConsulAndNomad starts a lone Consul server, and a Nomad that registers services there.
func (h *host) startConsulAndNomad(client agent.Config, networks ...*lab.Network) *node {
	h.T.Helper()
	h.Start(h.Command(consulBinary(), "agent", "-dev", "-bind", "127.0.0.1", "-log-level", "warn",
		"-hcl", "disable_update_check = true", "-hcl", "disable_anonymous_signature = true"))
	h.awaitSuccess(consulBinary(), "catalog", "services")
	client.Consul = consulAddress
	n := h.startNomad(client, networks...)
	if n.client.AtLeast(1, 7) {
		h.T.Skip("this Nomad needs a later Consul than conda-forge has; `make test-hosts` runs the test with 1.6.3")
	}
	return n
}

// passing waits until Consul has an instance of a service that passes its checks, and returns its address.
func (h *host) passing(service string) netip.AddrPort {
	h.T.Helper()
	var instances []struct {
		Service struct {
			Address netip.Addr
			Port    uint16
		}
	}
	h.await(func() error {
		out, err := h.try(rootfs+"/bin/wget", "-qO-", "http://"+consulAddress+"/v1/health/service/"+service+"?passing")
		if err = errors.Join(err, json.Unmarshal([]byte(out), &instances)); err == nil && len(instances) == 0 {
			return errors.New("no instance of " + service + " passes")
		}
		return err
	})
	return netip.AddrPortFrom(instances[0].Service.Address, instances[0].Service.Port)
}

// Consul shows a macvlan service at the container's address, and its check, which
// runs on the host, passes there (nomad#12256).
func TestConsulServiceOnMacvlan(t *testing.T) {
	both(t, func(h *host) {
		n := h.startConsulAndNomad(agent.Config{}, h.Shipped("macvlan"))
		job := withPort(agent.Job("web", "cni/macvlan", 1), 8080)
		job.TaskGroups[0].Services = []*api.Service{{Name: "web", PortLabel: "http", AddressMode: "alloc", Checks: []api.ServiceCheck{
			{Type: "tcp", AddressMode: "alloc", Interval: time.Second, Timeout: time.Second},
		}}}
		alloc := n.place(job)
		task := n.client.Netns(alloc.ID)
		task.Serve(lab.Port)
		shown := h.passing("web")
		contains(h, task.Sh("ip -o addr show dev eth0"), " "+shown.Addr().String()+"/24")
		h.LAN.Reaches(shown.Addr().String(), int(shown.Port()), alloc.ID)
	})
}

// connectJob returns an unedited bridge job whose task is Consul's own mesh proxy.
func connectJob(service string, hostPort int, flags ...string) *api.Job {
	job := withPort(agent.Job(service, "bridge", 1, append([]string{consulBinary(), "connect", "proxy", "-service", service,
		"-http-addr", "unix://${NOMAD_ALLOC_DIR}/tmp/consul_http.sock"}, flags...)...), hostPort)
	job.TaskGroups[0].Services = []*api.Service{{Name: service, PortLabel: "http", TaskName: "task", Connect: &api.ConsulConnect{Native: true}}}
	return job
}

// Two Connect-native groups talk over mutual TLS, through a host port of the drop-in.
func TestConsulConnectByDropIn(t *testing.T) {
	const servicePort, upstreamPort = 5432, 7000
	both(t, func(h *host) {
		n := h.startConsulAndNomad(agent.Config{CNIPath: h.installDropIn()})
		db := n.place(connectJob("db", 8081, "-listen", ":"+strconv.Itoa(lab.Port), "-service-addr", fmt.Sprint("127.0.0.1:", servicePort)))
		app := n.place(connectJob("app", 8082, "-upstream", fmt.Sprint("db:", upstreamPort)))
		n.recorded(db)
		n.recorded(app)
		n.client.Netns(db.ID).Serve(servicePort)
		equal(h, "db's address in Consul", h.passing("db").String(), lab.HostV4+":8081")
		ask := func() string {
			answer, _ := n.client.Netns(app.ID).Ask(lab.TCP, "127.0.0.1", upstreamPort)
			return answer.Server
		}
		awaitAnswer := func(want string) {
			h.T.Helper()
			h.await(func() error {
				if got := ask(); got != want {
					return fmt.Errorf("the upstream is answered by %q, want %q", got, want)
				}
				return nil
			})
		}
		awaitAnswer(db.ID)
		h.LAN.Misses(lab.HostV4, 8081) // it has no certificate

		h.run(consulBinary(), "intention", "create", "-deny", "app", "db")
		awaitAnswer("")
		h.run(consulBinary(), "intention", "delete", "app", "db")
		awaitAnswer(db.ID)
	})
}
