version: "2"

run:
  timeout: 25m # In CI it yields to the tests.
  allow-parallel-runners: true

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - asasalint
    - bidichk
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errname
    - errorlint
    - exhaustive
    - gocheckcompilerdirectives
    - gocritic
    - gosec
    - intrange
    - makezero
    - mirror
    - misspell
    - modernize
    - nilerr
    - nilnesserr
    - noctx
    - nolintlint
    - nosprintfhostport
    - predeclared
    - reassign
    - revive
    - unconvert
    - unparam
    - usestdlibvars
    - wastedassign
  settings:
    depguard:
      rules:
        public-packages-stand-alone:
          files: ["**/pkg/**"]
          deny:
            - pkg: nomad-bridge-cni/internal
              desc: pkg/ imports nothing from internal/
        # Each folder of internal/ imports only those after it: app, feature, core, nomad, host, linux, model.
        # Tests may put the layers together.
        feature:
          files: ["**/internal/feature/**", "!$test"]
          deny:
            - {pkg: nomad-bridge-cni/internal/app, desc: imports run downwards only}
        core:
          files: ["**/internal/core/**", "!$test"]
          deny:
            - {pkg: nomad-bridge-cni/internal/app, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/feature, desc: imports run downwards only}
        nomad:
          files: ["**/internal/nomad/**", "!$test"]
          deny:
            - {pkg: nomad-bridge-cni/internal/app, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/feature, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/core, desc: imports run downwards only}
        host:
          files: ["**/internal/host/**", "!$test"]
          deny:
            - {pkg: nomad-bridge-cni/internal/app, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/feature, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/core, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/nomad, desc: imports run downwards only}
        linux:
          files: ["**/internal/linux/**", "!$test"]
          deny:
            - {pkg: nomad-bridge-cni/internal/app, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/feature, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/core, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/nomad, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/host, desc: imports run downwards only}
        model:
          files: ["**/internal/model/**", "!$test"]
          list-mode: lax
          allow: [nomad-bridge-cni/internal/model]
          deny:
            - {pkg: nomad-bridge-cni/internal, desc: imports run downwards only}
            - {pkg: os, desc: the model is pure}
            - {pkg: syscall, desc: the model is pure}
            - {pkg: golang.org/x/sys, desc: the model is pure}
            - {pkg: github.com/vishvananda, desc: the model is pure}
        features-are-listed-in-main:
          files: ["**/internal/app/**", "!$test"]
          deny:
            - {pkg: nomad-bridge-cni/internal/feature, desc: only a main function names a feature}
        cluster-stands-alone:
          files: ["**/internal/feature/cluster/**", "!$test"]
          list-mode: lax
          allow: [nomad-bridge-cni/internal/feature/cluster$, nomad-bridge-cni/internal/feature/cluster/]
          deny:
            - {pkg: nomad-bridge-cni/internal/feature, desc: features meet only through the core}
        clusteripam-stands-alone:
          files: ["**/internal/feature/clusteripam/**", "!$test"]
          list-mode: lax
          allow: [nomad-bridge-cni/internal/feature/clusteripam$, nomad-bridge-cni/internal/feature/clusteripam/]
          deny:
            - {pkg: nomad-bridge-cni/internal/feature, desc: features meet only through the core}
        dropin-stands-alone:
          files: ["**/internal/feature/dropin/**", "!$test"]
          list-mode: lax
          allow: [nomad-bridge-cni/internal/feature/dropin$, nomad-bridge-cni/internal/feature/dropin/]
          deny:
            - {pkg: nomad-bridge-cni/internal/feature, desc: features meet only through the core}
        policy-stands-alone:
          files: ["**/internal/feature/policy/**", "!$test"]
          list-mode: lax
          allow: [nomad-bridge-cni/internal/feature/policy$, nomad-bridge-cni/internal/feature/policy/]
          deny:
            - {pkg: nomad-bridge-cni/internal/feature, desc: features meet only through the core}
        services-stands-alone:
          files: ["**/internal/feature/services/**", "!$test"]
          list-mode: lax
          allow: [nomad-bridge-cni/internal/feature/services$, nomad-bridge-cni/internal/feature/services/]
          deny:
            - {pkg: nomad-bridge-cni/internal/feature, desc: features meet only through the core}
    exhaustive:
      default-signifies-exhaustive: true
    gosec:
      excludes:
        - G103 # some system calls have no safe wrapper
        - G104 # errcheck covers it
        - G115 # the kernel's interfaces are fixed-width integers throughout
        # Running plugins and opening files that root's configuration names is the job.
        - G204
        - G304
        - G702
        - G703
    govet:
      enable: [nilness, unusedwrite]
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
    rules:
      # Tests want seeded randomness and runnable files.
      - path: (_test\.go$|^test/)
        linters: [gosec]

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [nomad-bridge-cni]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
