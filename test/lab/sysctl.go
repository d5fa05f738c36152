package lab

import (
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"
)

// unlisted are per-link sysctls that a snapshot leaves out. The kernel keeps mtu
// equal to the link's own, and stable_secret cannot be read until it is set.
var unlisted = map[string]bool{"mtu": true, "stable_secret": true}

// sysctls lists the settings that plugins write, as "sysctl KEY VALUE". To keep
// the list short, a link's setting is listed only if it differs from the default
// for new links.
func sysctls() []string {
	lines := []string{sysctlLine("net/ipv4/ip_forward", readSysctl("net/ipv4/ip_forward"))}
	for _, conf := range []string{"net/ipv4/conf", "net/ipv6/conf"} {
		links := sysctlNames(conf)
		for _, name := range sysctlNames(conf + "/default") {
			if unlisted[name] {
				continue
			}
			byDefault := readSysctl(path.Join(conf, "default", name))
			for _, link := range links {
				key := path.Join(conf, link, name)
				if value := readSysctl(key); value != "" && (value != byDefault || link == "default") {
					lines = append(lines, sysctlLine(key, value))
				}
			}
		}
	}
	// These appear in every namespace as soon as any test loads br_netfilter, so
	// they are listed only if they differ from what the module starts with.
	for _, name := range sysctlNames("net/bridge") {
		initial := "0"
		if strings.HasPrefix(name, "bridge-nf-call-") {
			initial = "1"
		}
		if value := readSysctl("net/bridge/" + name); value != initial {
			lines = append(lines, sysctlLine("net/bridge/"+name, value))
		}
	}
	return lines
}

func sysctlLine(key, value string) string { return "sysctl " + key + " " + value }

// sysctlNames lists a directory, which is missing if its module is not loaded.
func sysctlNames(dir string) (names []string) {
	entries, _ := os.ReadDir("/proc/sys/" + dir)
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

// readSysctl returns "" for a setting whose link has just gone. A snapshot reads
// hundreds of them, and os.ReadFile would take three times the system calls.
func readSysctl(key string) string {
	fd, err := unix.Open("/proc/sys/"+key, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return ""
	}
	defer unix.Close(fd)
	var value [64]byte
	size, _ := unix.Read(fd, value[:])
	return strings.TrimSpace(string(value[:max(size, 0)]))
}
