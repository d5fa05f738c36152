package integration

import (
	"os"
	"testing"

	"nomad-bridge-cni/test/lab"
)

func TestMigrateUnderRunningContainers(t *testing.T) {
	onOneBackend(t, lab.IPTablesLegacy, func(h *lab.Host) {
		stock := h.Conflist(shape(h, "nomad-bridge-copy"))
		old := stock.Add(h.Container("old", 8080))
		var migrated string
		readOnly(h, func() { migrated = operate(h, "migrate", stock.File) })
		n := h.Conflist(migrated)
		equal(h, "file", n.File, stock.File)
		c := n.Add(h.Container("new", 8081))
		equal(h, "the next lease", old.IP()+" "+c.IP(), "10.201.0.2 10.201.0.3")
		answers(h, 8080, old)
		answers(h, 8081, c)
		healthy(h)
		n.Check(old)
		n.Del(old, c)
		lacks(h, h.Rules()+h.Sh("ls "+leases+n.List.Name), "10.201.0.2", "10.201.0.3", "CNI-DN-")
	})
}

func TestMigrateASingleConf(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Write("/run/one.conf", "\ufeff// ours\r\n"+bridge("one0", "10.2.0.0/24", `"name": "one"`, `"cniVersion": "0.2.0"`)+"\r\n", 0o644)
		migrated := tryOperate(h, "migrate", "/run/one.conf").exits(0, "BOM", "one.conf:1:1: JSON does not allow a comment", "raised to 0.4.0", "ends in .conflist")
		c := h.Conflist(migrated).Add(h.Container("web"))
		h.Reaches(c.IP(), lab.Port, c.Name)
		h.Sh("test -f " + leases + "one/" + c.IP())

		file, err := os.Open("/run/one.conf")
		h.Must(err)
		defer file.Close()
		piped := operatorCmd(h, "migrate", "-")
		piped.Stdin = file
		out, err := piped.Output()
		h.Must(err)
		equal(h, "from standard input", string(out), migrated)
		contains(h, operate(h, "migrate", "--json", "/run/one.conf"), `"conflist": {`, `"notes": [`)

		h.Write("/run/bad.conflist", "{“name”: 1}", 0o644)
		equal(h, "output", tryOperate(h, "migrate", "/run/bad.conflist").exits(2, "bad.conflist:1:2", "straight double quotes"), "")
		tryOperate(h, "migrate", "/run/none.conflist").exits(2, "/run/none.conflist")
	})
}
