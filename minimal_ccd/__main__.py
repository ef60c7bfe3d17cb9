from minimal_ccd.cli import main

raise SystemExit(main())
