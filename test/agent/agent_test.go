package agent_test

import (
	"os"
	"path/filepath"
	"testing"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

func TestAllocationOutlivesItsAgent(t *testing.T) {
	for _, where := range []string{"local", "separate"} {
		t.Run(where, func(t *testing.T) {
			if !agent.Isolate(t) {
				return
			}
			h := lab.NewHost(t, lab.IPTablesNFT)
			h.Connect()
			conflist, err := os.ReadFile(filepath.Join(lab.Root(), "conflist", "bridge.conflist"))
			h.Must(err)
			config := agent.Config{Conflists: []string{string(conflist)}}
			if where == "separate" {
				config.Machine = agent.NewMachine(h, h.LAN)
			}
			server := agent.StartServer(h, agent.Config{Address: lab.HostV4})
			client := agent.StartClient(h, config, server)
			agent.Ready(client)

			server.Submit(agent.Job("web", "cni/"+h.Conflist(string(conflist)).List.Name, 1))
			alloc := server.Running("web", 1)[0]
			client.Netns(alloc.ID).Serve(lab.Port)
			client.Restart()
			client.Machine.Reaches(alloc.NetworkStatus.Address, lab.Port, alloc.ID)
			client.Machine.Sh("test -d '" + lab.StateDir + "'")
			if _, err := os.Stat(lab.StateDir); (err == nil) != (where == "local") {
				t.Errorf("the sandbox's own state directory: %v", err)
			}
			server.StopJob("web")
		})
	}
}
