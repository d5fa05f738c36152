package liveness

import (
	"fmt"
	"os"
	"slices"
	"strings"
)

var networkFileSystems = []string{"nfs", "nfs4", "cifs", "smb3", "ceph", "9p", "virtiofs", "afs", "lustre", "autofs"}

// remoteType matches the file systems on which a lookup waits for a server. A thread
// that waits for a FUSE server cannot even be killed, so its process cannot exit.
func remoteType(name string) bool {
	return strings.HasPrefix(name, "fuse") || slices.Contains(networkFileSystems, name)
}

var unescapePath = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`)

// mountTable is what a thread's mountinfo says, by mount point.
type mountTable struct {
	// namespaces has network namespaces, as in "net:[4026531840]".
	namespaces map[string]string
	// remote has file system types.
	remote map[string]string
}

func readMounts(thread string) (mountTable, error) {
	table := mountTable{map[string]string{}, map[string]string{}}
	text, err := os.ReadFile(thread + "/mountinfo")
	for line := range strings.Lines(string(text)) {
		mount, source, _ := strings.Cut(line, " - ")
		fsType, _, _ := strings.Cut(source, " ")
		fields := strings.Split(mount, " ")
		if len(fields) < 5 {
			continue
		}
		root := fields[3]
		mountPoint := unescapePath.Replace(fields[4])
		switch {
		case fsType == "nsfs" && strings.HasPrefix(root, "net:["):
			table.namespaces[mountPoint] = root
		case remoteType(fsType):
			table.remote[mountPoint] = fsType
		}
	}
	return table, err
}

// checkLocal fails if the way to path leads through a remote file system. The root
// does not count, or a host that boots from one could never be scanned.
func (t mountTable) checkLocal(path string) error {
	for point, fsType := range t.remote {
		if strings.HasPrefix(path+"/", point+"/") {
			return fmt.Errorf("%s is on a %s mount, which might not answer", path, fsType)
		}
	}
	return nil
}
